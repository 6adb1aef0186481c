"""python -m sdecast.prepare"""

from .commands.prepare import main

if __name__ == "__main__":
    main()
