"""python -m sdecast.evaluate"""

from .commands.evaluate import main

if __name__ == "__main__":
    main()
