"""The update rules in float64, on whole tables, written from their formulas alone."""

import importlib
from pathlib import Path

import torch

from recsys import optim

CONFIGS = Path(__file__).parents[2] / "configs"


def group_classes(group):
    """{option: class} for a config group, read as text so that these tests need only torch."""
    classes = {}
    for path in sorted((CONFIGS / group).glob("*.yaml")):
        target = path.read_text().split("_target_: ")[1].split()[0]
        if target != "???":
            module, name = target.rsplit(".", 1)
            classes[path.stem] = getattr(importlib.import_module(module), name)
    return classes


RULES = group_classes("optimizer")


def norm(x):
    return x.norm(dim=1, keepdim=True)


class OracleTable:
    def __init__(self, rule, weights):
        self.rule = getattr(rule, "rule", rule)
        self.t = 0
        self.w = weights.double().cpu().clone()
        self.m, self.v = torch.zeros_like(self.w), torch.zeros_like(self.w)
        self.is_ensemble = isinstance(self.rule, optim.EnsembleRowwiseAdagrad)
        if self.is_ensemble:
            from_weights = self.rule.ema_init == "weights" and self.rule.step_mode != "scaling"
            self.ema = self.w * from_weights

    def start_step(self):
        self.t += 1
        if not self.is_ensemble:
            return
        r, t = self.rule, self.t
        warmup = t <= r.step_start
        periodic = r.step_start > 0 and t % r.step_start == 0
        reset = {"warmup": warmup, "periodic": periodic, "both": warmup or periodic}[r.ema_reset]
        default = {"scaling": 0.02, "nesterov": -0.3, "ema": 0.5}[r.step_mode]
        c = 0 if reset else default if r.step_ema_coef is None else r.step_ema_coef
        before = self.w.clone()
        if t % r.step_ema == 0:
            self.ema = c * self.ema + (1 - c) * before
        if t % r.step_swap == 0:
            self.w = self.ema.clone()
        if t % r.step_ema == 0:
            self.ema = {"scaling": 0 * before, "nesterov": before, "ema": self.ema}[r.step_mode]

    def update(self, ids, grad, factor=1.0):
        """`grad` is dense; only the rows in `ids` change, unless the rule reaches all."""
        if self.rule is None:
            return
        sweeps = self.rule.name == "rowwise_rmsprop" or getattr(self.rule, "half_life", None)
        rows = torch.arange(len(self.w)) if self.rule.reach == "all" or sweeps else ids.unique()
        step = self._step(
            self.w[rows], grad[rows], self.m[rows], self.v[rows], self.rule.lr * factor
        )
        self.w[rows], self.m[rows], self.v[rows] = step

    def _step(self, w, g, m, v, lr):
        r, name, t = self.rule, self.rule.name, self.t
        if name == "sgd":
            return w - lr * g, m, v
        if name == "adagrad":
            v = v + g * g
            return w - lr * g / (v.sqrt() + r.eps), m, v
        if name.endswith("rowwise_adagrad"):
            if r.weight_decay_mode == "l2":
                g = g + r.weight_decay * w
            else:
                w = w * (1 - lr * r.weight_decay)
            v = v * 0.5 ** (1 / r.half_life if r.half_life else 0) + (g * g).mean(1, keepdim=True)
            w = w - lr * g / (v.sqrt() + r.eps)
            if r.max_norm:
                w = torch.where(norm(w) > r.max_norm, w * r.max_norm / norm(w), w)
            return w, m, v
        if name == "rowwise_rmsprop":
            s = (g * g).mean(1, keepdim=True)
            v = torch.where(s > 0, r.beta * v + (1 - r.beta) * s, v)
            rate = lr / (v.sqrt() + r.eps)
            return (w - rate * g) * (-rate * r.weight_decay).exp(), m, v
        if name.endswith(("adam", "lamb")):
            l2 = r.weight_decay_mode == "l2"
            g = g + l2 * r.weight_decay * w
            m = r.beta1 * m + (1 - r.beta1) * g
            squares = (g * g).mean(1, keepdim=True) if name.startswith("partial") else g * g
            v = r.beta2 * v + (1 - r.beta2) * squares
            u = (m / (1 - r.beta1**t)) / ((v / (1 - r.beta2**t)).sqrt() + r.eps) + (
                not l2
            ) * r.weight_decay * w
            if name.endswith("lamb"):
                u = u * torch.where(norm(w) * norm(u) == 0, 1, norm(w) / norm(u))
            return w - lr * u, m, v
        if name == "lars_sgd":
            trust = r.eta * norm(w) / (norm(g) + r.weight_decay * norm(w))
            m = r.momentum * m + lr * torch.where(norm(w) * norm(g) == 0, 1, trust) * (
                g + r.weight_decay * w
            )
            return w - m, m, v
        assert name == "ftrl", f"add the formula of {name} here"
        z, n = m + g - ((v + g * g).sqrt() - v.sqrt()) / lr * w, v + g * g
        shrunk = -(z - z.sign() * r.l1) / ((r.beta + n.sqrt()) / lr + r.l2)
        return torch.where(z.abs() <= r.l1, 0, shrunk), z, n


def pool(weight, ids, lengths, id_weights=None):
    """[bags, width] sums."""
    vectors = weight[ids] if id_weights is None else weight[ids] * id_weights[:, None]
    bag_of_id = torch.arange(len(lengths)).repeat_interleave(lengths)
    return weight.new_zeros(len(lengths), weight.shape[1]).index_add(0, bag_of_id, vectors)
