"""The sums that Dice and cross-entropy are made of."""
