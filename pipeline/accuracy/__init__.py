"""How far a lowered program is from the model, and the precision that keeps it near."""
