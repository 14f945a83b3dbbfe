"""Turns a user's names into ones that file systems and wandb take."""

import hashlib
import re

SET_ASIDE = "set-aside-"  # in the name of a folder that holds replaced runs


def digest(value: object) -> str:
    return "v" + hashlib.sha256(ascii(value).encode()).hexdigest()[:9]  # with a letter, no spreadsheet sees a number


def file_name(text: str) -> str:
    return re.sub(r"[^\w.+-]+|^\.+", "_", text)


def wandb_name(text: str) -> str:
    """wandb takes 64 characters and splits tags at commas. Its views refuse `+`, and their filters garble `=`."""
    plain = re.sub(r"[^\w .:/-]", "_", text, flags=re.ASCII)
    return text if plain == text and len(text) <= 64 else f"{plain[:53]}-{digest(text)}"  # two names stay two
