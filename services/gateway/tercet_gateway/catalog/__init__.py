"""The names that requests give: which model, and which version of it, each one stands for."""
