"""Python prefers the compiled module of this name, so this runs only where there is none."""

raise ImportError("cgraph's extension is not built for this Python. Run `pip install` on cgraph.")
