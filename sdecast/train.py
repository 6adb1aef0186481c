"""python -m sdecast.train"""

from .commands.train import main

if __name__ == "__main__":
    main()
