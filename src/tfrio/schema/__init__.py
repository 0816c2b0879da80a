"""What a feature is: its dtype, shape and encoding."""
