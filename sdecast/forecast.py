"""python -m sdecast.forecast"""

from .commands.forecast import main

if __name__ == "__main__":
    main()
