"""Mean-field fitted Q-iteration."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np

from mf_scale.config import Config
from mf_scale.data.actions import levers_for
from mf_scale.data.arrays import Array, require_squarable
from mf_scale.data.populations import Populations
from mf_scale.data.transitions import Transitions
from mf_scale.dynamics.backup import prepare_backup
from mf_scale.dynamics.memory import split_memory
from mf_scale.embedding.embedded import Embedded, fingerprint, unpack
from mf_scale.embedding.repeats import original_steps
from mf_scale.embedding.views.latent import LatentView
from mf_scale.errors import DataWarning, InputError
from mf_scale.estimators.base import KernelModel
from mf_scale.estimators.controller import Controller
from mf_scale.estimators.stages import completed, plan_fit, summaries_of, tune_once
from mf_scale.evaluation.evaluate import evaluate
from mf_scale.evaluation.learned import LearnedPolicy
from mf_scale.evaluation.policies import stands_for_its_model
from mf_scale.fqi.iteration import fit_q
from mf_scale.fqi.problem import Problem
from mf_scale.fqi.warm_start import newton_targets
from mf_scale.model.inputs import as_answer, as_batches
from mf_scale.parallel.job import Job
from mf_scale.policy.diagnosis import diagnose
from mf_scale.policy.explanation import Explanation, explain
from mf_scale.policy.greedy import Decisions, GreedyPolicy
from mf_scale.route import choose_model
from mf_scale.runtime.shrinking import explaining_exhaustion
from mf_scale.storage.files import PathLike


@dataclass(eq=False, repr=False)
class MFFQI(KernelModel):
    """Learns Q(population, action) from logged transitions, and acts greedily on it.

    Args:
        gamma: the discount, in [0, 1). With a horizon it may be 1.
        horizon: plan for this many steps, after which nothing counts. It rules out `iterations` and
            `initial_q`.
        action_space: a Gymnasium `Box`, `Discrete`, `MultiDiscrete` or a `Tuple` of them. Actions
            are then numbers, one for each lever, and nearby ones share what is learned.
        backup: where Q's targets come from: "dynamics" that are fitted to the log, or the "log"
            itself, row by row. "auto" takes the dynamics if they agree with the log.
        variant: "default", "paper" for Algorithm 1 to the letter, or its "deep_sets" form. The
            paper's outer kernel is "rbf"; deep sets use "relu" and "linear". Neither has pessimism.
        features: the length of an embedding, an even number up to 2^20; "auto" is 512. "exact" sums
            the inner kernel, by default "rbf", over all pairs of agents instead, for small batches.
        inner: the kernel on agents: "multiscale" (the default), "rbf", "matern12", "matern32" (or
            "matern"), "matern52", "relu", a dict with name and lengthscale, or a gpytorch kernel.
        view: what the outer kernel sees of a population: its embedding, "denoised" or "raw", its
            columns' "moments", or a few "latent" coordinates, whose dynamics are then fitted.
            "pruned" is "denoised" from only a few features, if the log is long. "focused" is
            "denoised" from only a few of many columns.
        outer: the kernel on that view: "linear", "rbf" or a Matern, in the same forms; "auto" is
            "matern32".
        rank: how many directions of the embedding to keep, or None for all. For "latent" it is a limit.
        ridge: lambda in (K + n lambda I) alpha = y.
        pessimism: how hard to penalise actions that the log says little about; "auto" is 3.
        outliers: "refuse" a few rewards that lie far beyond all others, or "keep" them as real.
        iterations: an integer takes exactly that many steps; "auto" goes on until `tol` is met.
        tol: the error allowed in Q, as a share of its spread; "auto" is 0.001.
        initial_q: Q_0, as a number, one per action, or an (n, A) array for the next states.
        q_bounds: (low, high), to which Q is clipped; "auto" follows from the rewards. None is no limit.
        solver: "direct" (Cholesky), "cg" (conjugate gradients) or "nystrom" (a few centres).
        centers: how many centres "nystrom" takes; "auto" adds them while they matter.
        backend: "keops", "triton" or "torch", for kernel products.
        device: a torch device; "auto" takes a CUDA GPU if there is one.
        dtype: "float32" or "float64", for embeddings and kernel products; "auto" mixes them.
        memory: a budget such as "4GiB"; "auto" is what is free.
        seed: fixes every random choice.
        progress: show progress on standard error.

    Attributes:
        actions_: the distinct logged labels, sorted. For levers, a row for each setting that the
            policy may choose.
        settings_: the options with every choice filled in, which skip the tuning.

    Example:
        >>> log = mf.envs.make("herding").sample(150, 200)  # Action 1 pushes down, and 2 pushes up.
        >>> model = mf.MFFQI(gamma=0.5).fit(log)
        >>> crowd = np.random.default_rng(0).normal(size=(200, 1))
        >>> model.predict([crowd + 1.5, crowd - 1.5]), model.decide([crowd + 50]).flagged
        (array([1, 2]), array([ True]))
    """

    _kind, _record = "MFFQI", GreedyPolicy

    gamma: float = 0.95
    _: KW_ONLY
    horizon: int | None = None
    action_space: Any = None
    backup: str = "auto"
    pessimism: float | str = "auto"
    iterations: int | str = "auto"
    initial_q: Any = "auto"
    q_bounds: Any = "auto"

    @explaining_exhaustion()
    def fit(self, data: Transitions | Embedded, checkpoint: PathLike | None = None) -> Self:
        """Learn from transitions, or from a batch that `mf.embed` made of them.

        Finished work goes to the folder `checkpoint`, from which the same call resumes. In a
        process group, all ranks make the call, share the work and get the model.

        Returns:
            This model.
        """
        with Job.open(partial(fingerprint, data), checkpoint, self.progress) as job:
            source, steps = unpack(data)
            config = Config.parse(self._options())
            require_squarable("rewards", steps.reward)
            doubts = [] if config.keeps_outliers else data.screen()
            levers = levers_for(steps, config.iteration.ranges)
            if levers and config.variant.is_literal:
                raise InputError("the paper has no numeric actions; use the default variant.")
            problem = Problem.of(
                steps, source.allowed, config.iteration, config.budget.device, levers
            )
            plan = plan_fit(config, source, problem.size(), job, problem)

            own, sample = summaries_of(source, [steps.state, steps.next_state], steps.reward, plan)
            originals = original_steps(sample, problem.steps)
            tune = partial(choose_model, config, plan.route, problem, sample, originals)
            tuned = tune_once(tune, sample, steps.state, plan)
            own = completed(source, own, tuned.spec.view, plan)
            with job.stage("prepare"):
                chosen, solver = tuned.hyperparameters, plan.route.solver
                system = prepare_backup(
                    problem, own, originals, chosen, config.pessimism, solver, job.ranks
                )
            fitted = fit_q(system, partial(job.looping, plan.checkpoint), newton_targets)
            fitted, memory = split_memory(fitted, sample)
            function = fitted.function(sample)
            sections, warnings = diagnose(fitted, function, sample, tuned, config.seed)
            warnings += map(DataWarning, doubts)

            policy = GreedyPolicy.of(fitted, function, sample, originals, config.seed)
            self._keep(replace(policy, memory=memory))
            backup = "dynamics" if isinstance(tuned.spec.view, LatentView) else "log"
            choices = {"backup": backup, "pessimism": config.pessimism}
            self._describe(plan, own, tuned, system.ridge, choices, sections, warnings)
        return self

    @explaining_exhaustion()
    def q_values(self, populations: Any, context: Any = None, *, steps_left: Any = None) -> Array:
        """Estimate Q*, less any penalty and clipped to `q_bounds`. The arguments are `predict`'s.

        Returns:
            An (m, len(actions_)) array, or a tensor for tensors.
        """
        batches, policy = self._batches(populations, context, reads_masks=False), self.fitted_
        stage = policy.stages(batches, steps_left)
        values = policy.values(batches, self.memory, stage=stage)
        return as_answer(policy.truncated(values, stage), batches)

    @stands_for_its_model
    @explaining_exhaustion()
    def predict(
        self, populations: Any, context: Any = None, allowed: Any = None, *, steps_left: Any = None
    ) -> np.ndarray:
        """Choose the best allowed action for each of m populations.

        Args:
            populations: as `Transitions` takes its states. A model that was fitted on a table also
                takes tables, with a population for each episode and step, in that order.
                If they have the actions too, a model with memory uses the earlier steps.
            context: (m, c) numbers, or a table or dict, if the log had context.
            allowed: (m, len(actions_)) flags, or a table or dict of flags that are named after the
                actions. For levers, there is a column for each value of a discrete one.
            steps_left: one number or m, which count this step too. The default is the horizon.

        Returns:
            (m,) labels, or for levers (m, levers) numbers.
        """
        batches = self._batches(populations, context, reads_masks=allowed is None)
        return self.fitted_.choose(batches, allowed, self.memory, steps_left=steps_left)[0]

    @explaining_exhaustion()
    def decide(
        self,
        populations: Any,
        context: Any = None,
        allowed: Any = None,
        *,
        fallback: Any = None,
        steps_left: Any = None,
    ) -> Decisions:
        """Do as `predict` does, and flag each population or action that is unlike anything logged.

        Flagged populations get the action `fallback`, if one is named and allowed.

        Returns:
            The actions, with their margins and flags.
        """
        batches = self._batches(populations, context, reads_masks=allowed is None)
        return self.fitted_.decide(batches, allowed, self.memory, fallback, steps_left)

    def controller(self) -> Controller:
        """Begin to act step by step, on each episode's history.

        Returns:
            A controller whose episodes have not begun.
        """
        return Controller(self._ready(), self.memory)

    @explaining_exhaustion()
    def explain(
        self, population: Any, context: Any = None, allowed: Any = None, *, steps_left: Any = None
    ) -> Explanation:
        """Explain the choice for one (agents, d) population, or one in a form that `predict` takes.

        Returns:
            What drives the gap between the best action and the next best.
        """
        is_bare = len(getattr(population, "shape", ())) == 2 and (
            self._ready().schema is None or not hasattr(population, "columns")
        )
        context = [context] if is_bare and _is_flat(context) else context
        allowed = [allowed] if is_bare and _is_flat(allowed) else allowed
        batches = self._batches([population] if is_bare else population, context, allowed is None)
        return explain(self.fitted_, batches, allowed, self.memory, steps_left)

    def score(self, data: Transitions | Embedded, y: None = None) -> float:
        """Estimate the policy's value on a log, by `mf.evaluate`.

        Returns:
            The value. If it cannot be trusted, its interval's low end, so that a guess wins no search.
        """
        found = evaluate(self, data, seed=self.seed, device=self.device, memory=self.memory)
        return found.value if found.trusted else found.low

    @explaining_exhaustion()
    def export(self, path: PathLike) -> None:
        """Write the policy as an ONNX graph, which needs neither torch nor this library to run."""
        from mf_scale.policy.export import export_policy  # It needs packages that are optional.

        self._require_fitted()
        export_policy(self.fitted_, "has_masks" in self._summary["data"], path)

    def __policy__(self) -> LearnedPolicy:
        """How `mf.evaluate` and `mf.assess` see this model."""
        self._require_fitted()
        return LearnedPolicy(self, self.fitted_, self.settings_, self._summary)

    def _keep(self, fitted: GreedyPolicy) -> None:
        self.fitted_, self.actions_ = fitted, fitted.actions.for_user(fitted.labels)

    def _batches(self, populations: Any, context: Any, reads_masks: bool) -> list[Populations]:
        policy = self._ready()
        labels = policy.actions.mask_labels if reads_masks else None
        return as_batches(
            populations, policy.function, context, self.memory, labels, policy.remembered_actions
        )


def _is_flat(given: Any) -> bool:
    return isinstance(given, list | tuple | np.ndarray) and np.ndim(given) == 1
