"""The command line. A command imports the code that it needs only when it runs."""
