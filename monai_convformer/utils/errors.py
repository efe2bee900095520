"""Users' mistakes: one exception, and its wording."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches

MOST_SHOWN = 8  # problems in one message


class UserError(ValueError):
    """A problem with a file or an option. The message names it and the cure, and is shown without a traceback."""


def user_error(error: BaseException | None) -> UserError | None:
    """The user's mistake behind `error`, if there is one: MONAI wraps what components and transforms raise."""
    while error is not None and not isinstance(error, UserError):
        error = error.__cause__
    return error


@contextmanager
def plain_mistakes() -> Iterator[None]:
    """Raise a user's mistake as itself, without what MONAI wrapped around it."""
    try:
        yield
    except RuntimeError as error:
        if mistake := user_error(error):
            raise mistake from None
        raise


def root_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def is_out_of_memory(error: BaseException) -> bool:
    """torch's CPU allocator raises a plain RuntimeError."""
    import torch  # here, so that `convformer --help` answers at once

    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "DefaultCPUAllocator" in str(error)


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


def refuse(problems: Sequence[str], most: int | None = MOST_SHOWN) -> None:
    """Raise one error that lists the problems of a dataset, if there are any."""
    lines = list(dict.fromkeys(problems))
    if most is not None and len(lines) > most:
        lines[most:] = [f"... and {len(lines) - most} more problems; `convformer check` lists them all."]
    if lines:
        raise UserError("\n".join(lines))


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or nothing."""
    return "".join(f" Did you mean {match}?" for match in get_close_matches(word, list(choices), n=1))
