"""`python -m cgraph`."""

from cgraph.ray_dropin.launcher import main

if __name__ == "__main__":
    main()
