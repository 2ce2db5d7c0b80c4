"""What a user is shown of a designed controller."""
