"""Makes ``python -m layerscope`` the same program as ``layerscope``."""

from layerscope._cli import main

if __name__ == "__main__":
    main()
