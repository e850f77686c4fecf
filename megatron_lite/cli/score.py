"""Score a model on tasks of lm-evaluation-harness, under any layout and without an export."""

import json
import os
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from jinja2 import TemplateError

from megatron_lite.config.commands import SCORE
from megatron_lite.config.tools import TasksConfig
from megatron_lite.distributed.launch import current_environment
from megatron_lite.distributed.rank_info import is_first_rank
from megatron_lite.utils.console import say
from megatron_lite.utils.errors import UserError, require
from megatron_lite.utils.files import write_lines
from megatron_lite.utils.machine import require_extra


def main(argv: Sequence[str]) -> None:
    settings = SCORE.resolve(argv, current_environment())
    config = settings.tasks
    require_extra("lm-eval", "lm_eval", "Scoring")
    from datasets.exceptions import DatasetsError
    from lm_eval import simple_evaluate
    from lm_eval.utils import handle_non_serializable, make_table

    from megatron_lite.api.harness import MegatronLiteLM

    model = MegatronLiteLM(settings=settings)
    require(
        config.apply_chat_template or not settings.chat.chat_template, "--chat-template needs --apply-chat-template."
    )
    manager, tasks = _find_tasks(config)
    output = Path(config.output).expanduser() if config.output and is_first_rank() else None
    if output:
        is_new = not output.exists()
        write_lines(output, (), append=True)  # a bad path shows before the work
        if is_new:
            output.unlink()
    try:
        results = simple_evaluate(
            model,
            tasks=tasks,
            task_manager=manager,
            num_fewshot=config.num_fewshot,
            limit=config.limit,
            batch_size=settings.harness.micro_batch_size,
            device=settings.compute.device,
            log_samples=config.log_samples,
            apply_chat_template=config.apply_chat_template,
            system_instruction=config.system_instruction,
            gen_kwargs=config.gen_kwargs,
            confirm_run_unsafe_code=config.confirm_run_unsafe_code,
        )
    except StopIteration:  # what datasets raises when it finds no record to take the columns from
        raise UserError("The harness cannot run these tasks. A task's data file is empty.") from None
    except (OSError, ValueError, KeyError, TypeError, TemplateError, DatasetsError) as error:
        # A task's data is missing or malformed, lacks a split or a field, or has a field of another type.
        cause = error.__cause__ if isinstance(error, DatasetsError) and error.__cause__ else error
        # For a key that a task lacks, the harness raises a bare error in the method of that name.
        detail = str(cause) or f"in {traceback.extract_tb(cause.__traceback__)[-1].name}"
        raise UserError(f"The harness cannot run these tasks. {type(cause).__name__}: {detail}") from None
    if not is_first_rank():
        return
    if output:
        write_lines(output, [json.loads(json.dumps(results, default=handle_non_serializable))])
    say("\n".join(make_table(results, part) for part in ("results", "groups") if results.get(part)))


def _find_tasks(config: TasksConfig) -> tuple[Any, list[str]]:
    """Returns the harness's index of tasks, and the names or files of the wanted ones."""
    from lm_eval.tasks import TaskManager

    folders = [str(Path(folder).expanduser()) for folder in config.include_path]
    for folder in folders:
        require(os.path.isdir(folder), f"--include-path {folder} is no folder.")
    wanted = [name for names in config.tasks for name in names.split(",") if name]
    manager = TaskManager(include_path=folders or None, include_defaults=False)
    if not set(wanted) <= set(manager.all_subtasks):  # the harness's own thousands of tasks take long to index
        manager = TaskManager(include_path=folders or None)
    tasks: list[str] = []
    for name in wanted:
        matches = [name] if os.path.isfile(name) else manager.match_tasks([name])
        if not matches:
            _require_readable_task_files(folders)
            raise UserError(f"--tasks {name} is no task. `lm-eval ls tasks` lists them, and --include-path adds yours.")
        tasks += matches
    return manager, list(dict.fromkeys(tasks))


def _require_readable_task_files(folders: Sequence[str]) -> None:
    """Names a file of the folders that is not valid YAML, which the harness passes over in silence."""
    for path in (path for folder in folders for path in sorted(Path(folder).rglob("*.yaml"))):
        try:
            yaml.compose(path.read_bytes())
        except (OSError, yaml.YAMLError) as error:
            raise UserError(f"Cannot read the task file {path}: {error}") from None
