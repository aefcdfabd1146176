"""Commands that parse, call the API and print."""
