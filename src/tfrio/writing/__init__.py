"""The one writer: source, plan, pieces, ordered map, sink and transaction."""
