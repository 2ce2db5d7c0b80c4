"""What a Program is: its graph, its operations and its entries, and what it means in float64."""
