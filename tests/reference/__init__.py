"""Each op in plain NumPy float64, written from its definition and not from its kernel."""
