"""Building a search, from its start or from a checkpoint, and making its checkpoints."""

from contextlib import closing

from promptopt.learners import Learner
from promptopt.policy.instruction_policy import InstructionPolicy
from promptopt.progress import Progress
from promptopt.prompts.words import Vocabulary
from promptopt.runs.checkpoints import Checkpoint
from promptopt.search.candidates import Candidates
from promptopt.search.context import Context
from promptopt.search.instructions import Instructions
from promptopt.search.loop import Search
from promptopt.search.per_input import Snapshots
from promptopt.search.problem import Problem
from promptopt.search.reading import Reading
from promptopt.search.sampling import generator
from promptopt.search.stages import Course
from promptopt.search.state import History, State
from promptopt.tensors import under, with_prefix

# Checkpoints hold the evaluator's replies under this prefix.
REPLIES = "replies"


def new_search(context: Context, course: Course, learner: type[Learner]) -> Search:
    """Make the choices that precede the first step, the vocabulary last."""
    proposer, budget, settings = context.proposer, context.budget, context.settings
    budget.paced_from = (budget.queries, budget.seconds)
    if settings.prompt.is_instruction:
        return _instruction_search(*course.search(None), learner, History())
    fluent = settings.prompt.fluent
    with closing(Progress("Preparing", context.show_progress, quiet_at_first=True)) as progress:
        budget.on_spend = lambda: progress.show(budget.fraction_used(0, 0.0))
        problem, reading = course.search(None)
        vocabulary = problem.propose() if settings.search.propose and not fluent else proposer.vocabulary()
        budget.on_spend = None
    if (settings.prompt.init or settings.prompt.required) and not fluent:
        vocabulary = proposer.favouring(vocabulary, settings.prompt.init or "")
    problem.setup.pieces = list(vocabulary.pieces)
    budget.paced_from = (budget.queries, budget.seconds)
    return _word_search(problem, reading, vocabulary, learner, History())


def restored_search(context: Context, course: Course, learner: type[Learner], saved: Checkpoint) -> Search:
    state = State.model_validate_json(saved.state)
    context.budget.carry_on_from(state.queries, state.seconds, state.tokens)
    context.budget.paced_from, context.budget.lost_seconds = state.paced_from, state.lost_seconds
    problem, reading = course.search(state.setup)
    if prompts := [problem.prompt(text) for text in state.scored_prompts]:
        context.evaluator.restore(problem.objective.question, prompts, under(REPLIES, saved.tensors))
    if context.settings.prompt.is_instruction:
        search = _instruction_search(problem, reading, learner, state.history)
    else:
        vocabulary = context.proposer.vocabulary(state.setup.pieces, saved.tensors.get("prior"))
        search = _word_search(problem, reading, vocabulary, learner, state.history)
    search.learner.restore(saved.tensors)
    search.candidates.restore(saved.tensors)
    return search


def checkpoint(search: Search) -> Checkpoint:
    budget, candidates = search.budget, search.candidates
    prompts, replies = search.evaluator.state(search.problem.objective.question)
    state = State(
        setup=search.problem.setup,
        history=search.history,
        queries=budget.queries,
        seconds=budget.seconds,
        tokens=budget.tokens,
        lost_seconds=budget.lost_seconds,
        paced_from=budget.paced_from,
        scored_prompts=[prompt.text for prompt in prompts],
    )
    tensors = search.learner.state() | candidates.policy.constants() | candidates.state()
    return Checkpoint(state.model_dump_json(), tensors | with_prefix(REPLIES, replies))


def _word_search(
    problem: Problem, reading: Reading, vocabulary: Vocabulary, learner: type[Learner], history: History
) -> Search:
    settings = problem.context.settings
    policy = problem.context.proposer.policy(vocabulary, learner.needs_values)
    candidates = Snapshots if settings.prompt.mode == "per_input" else Candidates
    return Search(
        candidates(problem, policy, history, settings.search, settings.seed), learner(policy, settings.learner), reading
    )


def _instruction_search(problem: Problem, reading: Reading, learner: type[Learner], history: History) -> Search:
    settings, backbone = problem.context.settings, problem.context.proposer.backbone
    random = generator(settings.seed, "init")
    policy = InstructionPolicy(
        backbone, problem.parts(), settings.policy_lm, settings.prompt, random, learner.needs_values
    )
    candidates = Instructions(problem, policy, history, settings.search, settings.seed)
    return Search(candidates, learner(policy, settings.learner), reading)
