"""What a build costs, and the page that says what a compile found."""
