"""python -m sdecast.simulate"""

from .commands.simulate import main

if __name__ == "__main__":
    main()
