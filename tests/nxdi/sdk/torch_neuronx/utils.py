import os


def get_platform_target():
    if not (chip := os.environ.get("STAND_IN_CHIP", "trn2")):
        raise RuntimeError("Unsupported Platform")
    return chip
