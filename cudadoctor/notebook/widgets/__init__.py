"""What is shown with buttons: the card for a dead context, a replay as it runs, and the table."""
