"""Templates: sandboxed Jinja. Other packages use `render`; the rest is its machinery."""
