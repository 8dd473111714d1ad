"""Settings that are each valid, but do not go together."""

from promptopt.config.recipes import Asked
from promptopt.data.table import MAX_CLASSES
from promptopt.errors import UserError
from promptopt.models.checks import check_proposer, check_task_lm
from promptopt.prompts.wording import Wording
from promptopt.settings import BudgetSettings, LearnerSettings, Settings, TaskSettings
from promptopt.tasks import TASKS, task_of


def check_together(settings: Settings) -> None:
    Wording(settings.prompt).check()
    if settings.prompt.init is not None and settings.search.layouts:
        raise UserError("prompt.init is written for one layout. Unset it, or set search.layouts=false.")
    _check_budget(settings.budget, settings.learner)
    task = task_of(settings.task.kind)
    _check_own_keys(settings.task)
    _check_style(settings, task.takes_instructions)
    task.check(settings)
    _check_sampling(settings.task)
    check_task_lm(settings.task_lm, settings.workers)
    check_proposer(settings.proposer)
    if settings.budget.tokens and not (settings.task_lm.url or settings.proposer.url):
        raise UserError("budget.tokens counts an endpoint's tokens. For a local model, set budget.queries.")


def _check_budget(budget: BudgetSettings, learner: LearnerSettings) -> None:
    ends = budget.queries or budget.minutes or budget.steps is not None or budget.tokens
    if not (ends or budget.patience):
        raise UserError("The run would never end. Set budget.queries, budget.minutes or budget.steps.")
    if learner.schedule in ("linear", "cosine") and not ends:
        raise UserError(
            f"learner.schedule={learner.schedule} needs to know when the run ends. "
            "Set budget.queries, budget.minutes or budget.steps."
        )


def _check_own_keys(task: TaskSettings) -> None:
    if len(task.labels or ()) > MAX_CLASSES:
        raise UserError(f"task.labels has {len(task.labels or ()):,} labels, over the limit of {MAX_CLASSES} classes.")
    for key, value in task:
        owners = [kind for kind, each in TASKS.items() if key in each.own_keys]
        if owners and value is not None and task.kind not in owners:
            raise UserError(f"task.{key} is for task={' or '.join(owners)}, and task={task.name} would ignore it.")


def _check_sampling(task: TaskSettings) -> None:
    if task.top_k == 1 and task.samples * task.groups > 1:
        raise UserError(
            "With task.top_k=1 all samples are the same. Raise it, or set task.samples=1 and task.groups=1."
        )


def _check_style(settings: Settings, possible: bool) -> None:
    prompt, policy, asked = settings.prompt, settings.policy_lm, Asked(settings.model_dump(), {})
    is_plain = policy.adaptor == "mlp" and not (prompt.fluent or prompt.is_instruction) and settings.search.shared
    if settings.learner.critic and not is_plain:
        raise UserError("learner.critic is for one prompt of words, from the MLP, and without prompt.fluent.")
    if policy.gradient_checkpointing and policy.adaptor != "lora":
        raise UserError("policy_lm.gradient_checkpointing needs policy_lm.adaptor=lora. The MLP has nothing to save.")
    if prompt.is_instruction:
        if not possible:
            raise UserError("prompt.style=instruction is for classification and task=generate.")
        if key := asked.against_an_instruction():
            raise UserError(f"That {key} is for prompt.style=words. Set that, or leave {key} out.")
    elif key := asked.only_for_an_instruction():
        raise UserError(f"{key} is for prompt.style=instruction. Set that, with a task_lm that generates text.")
    elif policy.adaptor == "lora" and (prompt.fluent or prompt.mode != "single" or policy.init == "paper"):
        raise UserError("prompt.fluent, prompt.mode=per_input and policy_lm.init=paper need policy_lm.adaptor=mlp.")
