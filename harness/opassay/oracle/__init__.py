"""What the answer is (the float64 truth) and how far from it an honest result may land (the budget)."""
