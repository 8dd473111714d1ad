"""Building a search, from its start or from a checkpoint, and making its checkpoints."""

from promptopt.learners import Learner
from promptopt.prompts.vocabulary import Vocabulary
from promptopt.runs.checkpoints import Checkpoint
from promptopt.search.candidates import Candidates
from promptopt.search.loop import Search
from promptopt.search.per_input import Snapshots
from promptopt.search.problem import Context, Problem, ProblemFactory
from promptopt.search.state import History, State
from promptopt.tensors import under, with_prefix

# Checkpoints of format 1 hold the evaluator's replies under this prefix.
REPLIES = "scorer"


def new_search(context: Context, make_problem: ProblemFactory, learner: type[Learner]) -> Search:
    """Make the choices that precede the first step, the vocabulary last."""
    problem, proposer, prompt = make_problem(context, None), context.proposer, context.proposer.prompt
    vocabulary = problem.propose() if context.settings.search.propose and not prompt.fluent else proposer.vocabulary()
    if (prompt.init or prompt.required) and not prompt.fluent:
        vocabulary = proposer.with_own_words(vocabulary)
    problem.setup.pieces = list(vocabulary.pieces)
    context.budget.paced_from = (context.budget.queries, context.budget.seconds)
    return _assemble(problem, vocabulary, learner, History())


def restored_search(
    context: Context, make_problem: ProblemFactory, learner: type[Learner], saved: Checkpoint
) -> Search:
    state = State.model_validate_json(saved.state)
    context.budget.carry_on_from(state.queries, state.seconds, state.tokens)
    context.budget.paced_from = state.paced_from
    problem = make_problem(context, state.setup)
    prompts = [problem.prompt(text) for text in state.scored_prompts]
    context.evaluator.restore(problem.objective.question, prompts, under(REPLIES, saved.tensors))
    vocabulary = context.proposer.vocabulary(state.setup.pieces, saved.tensors.get("prior"))
    search = _assemble(problem, vocabulary, learner, state.history)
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
        paced_from=budget.paced_from,
        scored_prompts=[prompt.text for prompt in prompts],
    )
    tensors = search.learner.state() | candidates.policy.constants() | candidates.state()
    return Checkpoint(state.model_dump_json(), tensors | with_prefix(REPLIES, replies))


def _assemble(problem: Problem, vocabulary: Vocabulary, learner: type[Learner], history: History) -> Search:
    settings = problem.context.settings
    policy = problem.context.proposer.policy(vocabulary, learner.needs_values)
    candidates = Snapshots if settings.prompt.mode == "per_input" else Candidates
    return Search(
        candidates(problem, policy, history, settings.search, settings.seed), learner(policy, settings.learner)
    )
