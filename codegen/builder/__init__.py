"""What users and blocks write a Program with."""
