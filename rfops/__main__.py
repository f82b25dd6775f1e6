"""`python -m rfops`, which is also how torchrun starts it."""

from rfops._cli.app import main

if __name__ == "__main__":
    main()
