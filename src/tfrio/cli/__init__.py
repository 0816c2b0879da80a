"""Parse the command's arguments and print its results."""
