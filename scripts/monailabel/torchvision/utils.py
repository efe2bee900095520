def make_grid(*args: object, **kwargs: object) -> None:
    raise ImportError("This needs torchvision. Install the build that matches your torch into .venv.")


save_image = make_grid
