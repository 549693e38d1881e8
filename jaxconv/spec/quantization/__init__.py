"""Static descriptions of quantisation: the recipes, and the axes that their scales follow."""
