from monai_convformer.cli import main

if __name__ == "__main__":
    main()
