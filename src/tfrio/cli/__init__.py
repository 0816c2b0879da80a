"""The tfrio command: argument parsing and display only."""
