"""Finding a model or a tokenizer, in a local folder or on the Hugging Face Hub."""

import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from megatron_lite.utils.errors import UserError, require


def resolve_folder(name_or_path: str, patterns: Sequence[str], what: str, beside: Path | None = None) -> Path:
    """Returns a local folder as it is, or the cached copy of those files of a hub model that match `patterns`.

    NAME@REVISION pins a branch, a tag or a commit. `what` starts any error message: the flag that gave the name,
    such as "--load". `beside` is an earlier result, whose revision is kept even if the hub has moved on since.
    """
    path = Path(os.path.expanduser(name_or_path))
    given = f"{what} {name_or_path}"
    require(name_or_path, f"{what} is empty. Give a folder or the name of a hub model.")
    if os.path.isdir(path):
        return path
    require(not os.path.exists(path), f"{given} is a file. Give a folder or the name of a hub model.")
    name, revision = split_revision(name_or_path)
    missing = f"{given}: there is neither such a folder nor such a hub model"
    require(not _is_plainly_a_path(name), f"{missing} (looked for {os.path.abspath(path)}).")
    return _download(name, patterns, beside.name if beside else revision, missing)


def split_revision(name: str) -> tuple[str, str | None]:
    model, _, revision = name.partition("@")
    return model, revision or None


def _is_plainly_a_path(name: str) -> bool:
    return name.startswith(("/", ".", "~")) or name.endswith("/") or name.count("/") > 1


def _download(name: str, patterns: Sequence[str], revision: str | None, missing: str) -> Path:
    # Imported late: it is slow to import, and local folders do not need it.
    from huggingface_hub import errors, snapshot_download

    lookup_error = _lookup_error(name)
    is_unreachable = "Timeout" in lookup_error
    try:
        return Path(
            snapshot_download(
                name,
                revision=revision if lookup_error else _commit_of_config(name, revision),
                allow_patterns=list(patterns),
                local_files_only=is_unreachable,
                tqdm_class=_DelayedProgressBar,
            )
        )
    except errors.GatedRepoError:
        raise UserError(f"{missing} open to you: it is gated. Accept its terms and run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise UserError(f"{missing}: {name} has no revision {revision}.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise UserError(f"{missing}. Check the spelling; for a private model, run `hf auth login`.") from None
    except Exception as error:  # the hub's HTTP library, and so the types of its errors, change between versions
        if cached := getattr(error, "snapshot_path", None):  # offline, and perhaps without only optional files
            return Path(cached)
        require(not is_unreachable, f"{missing} in the cache, and the hub does not answer. See HF_HUB_ETAG_TIMEOUT.")
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"{missing} that could be fetched. {type(error).__name__}: {reason}") from None


def _commit_of_config(name: str, revision: str | None) -> str | None:
    """Returns the commit from which the hub serves a model's config.json, or `revision` if there is no such file.

    A mirror's listing may name a commit whose files it lacks. transformers also goes by config.json.
    """
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name
    except errors.EntryNotFoundError:
        return revision


@cache
def _lookup_error(name: str) -> str:
    """Looks a model up within a time limit, and returns the name of the error's type, or "" if the hub has the model.

    A download's first lookup has no time limit, and a cluster's firewall may drop it without an answer.
    """
    from huggingface_hub import constants, model_info

    try:
        model_info(name, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:  # the download reports it, unless the cache has the model
        return type(error).__name__
    return ""


class _DelayedProgressBar(tqdm):
    """A progress bar that shows only once a download has taken a while, so that a cached model is quiet."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        settings.update(delay=2.0, leave=False, disable=None)
        super().__init__(*args, **settings)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        # tqdm's own delay does not hold back an explicit refresh.
        if self.format_dict["elapsed"] >= self.delay:
            super().display(msg, pos)
