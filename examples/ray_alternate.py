"""A trainer and an inference engine take turns on the same GPUs, as in reinforcement learning.

    python ray_alternate.py --gpus 8

Each GPU has one actor of each kind, and either may use all of its memory. The engines sample from a small language
model, and the trainers learn from the samples that count upwards most. It needs Ray and PyTorch.
"""

import argparse
from typing import Any

import ray
import torch
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import gpunap.ray

TOKENS, WIDTH, LENGTH, BATCH = 32, 1024, 16, 512
Weights = dict[str, torch.Tensor]


def new_model() -> torch.nn.Module:
    torch.manual_seed(0)
    return torch.nn.Sequential(
        torch.nn.Embedding(TOKENS, WIDTH), torch.nn.GELU(), torch.nn.Linear(WIDTH, TOKENS)
    ).cuda()


def rewards(samples: torch.Tensor) -> torch.Tensor:
    return (samples[:, 1:] == (samples[:, :-1] + 1) % TOKENS).float()


class Engine:
    def __init__(self, seed: int) -> None:
        self.model = new_model()
        torch.manual_seed(seed)

    @torch.no_grad()
    def sample(self, weights: Weights) -> torch.Tensor:
        self.model.load_state_dict(weights)
        tokens = [torch.randint(TOKENS, (BATCH,)).cuda()]
        for _ in range(LENGTH):
            tokens.append(torch.multinomial(self.model(tokens[-1]).softmax(-1), 1)[:, 0])
        # What goes to an actor that is suspended has to be in host memory.
        return torch.stack(tokens, 1).cpu()


class Trainer:
    def __init__(self) -> None:
        self.model = new_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), 3e-3)

    def weights(self) -> Weights:
        return {name: tensor.cpu() for name, tensor in self.model.state_dict().items()}

    def learn(self, weights: Weights, samples: torch.Tensor) -> Weights:
        self.model.load_state_dict(weights)
        samples = samples.cuda()
        losses = torch.nn.functional.cross_entropy(self.model(samples[:, :-1]).mT, samples[:, 1:], reduction="none")
        self.optimizer.zero_grad()
        (losses * rewards(samples)).mean().backward()
        self.optimizer.step()
        return self.weights()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpus", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=10)
    options = parser.parse_args()
    ray.init()
    # Half a GPU each is only Ray's bookkeeping: it puts both actors of a bundle on the same one.
    gpus, env = placement_group([{"GPU": 1}] * options.gpus), gpunap.ray.runtime_env()

    def on_gpu(index: int, kind: type) -> Any:
        place = PlacementGroupSchedulingStrategy(gpus, index)
        return ray.remote(num_cpus=0, num_gpus=0.5, scheduling_strategy=place, runtime_env=env)(kind)

    trainers = [on_gpu(index, Trainer).remote() for index in range(options.gpus)]
    weights = ray.get(trainers[0].weights.remote())
    gpunap.ray.suspend(trainers)
    # The engines start on empty GPUs, so one that sizes its cache by the free memory gets all of it.
    engines = [on_gpu(index, Engine).remote(index) for index in range(options.gpus)]
    for number in range(options.rounds):
        samples = ray.get([engine.sample.remote(weights) for engine in engines])
        there = gpunap.ray.switch(engines, trainers)
        learned = ray.get([trainer.learn.remote(weights, own) for trainer, own in zip(trainers, samples, strict=True)])
        weights = {name: torch.stack([each[name] for each in learned]).mean(0) for name in weights}
        back = gpunap.ray.switch(trainers, engines)
        reward = rewards(torch.cat(samples)).mean()
        print(f"round {number}: reward {reward:.3f}, switches of {there.seconds:.2f} and {back.seconds:.2f} s")


if __name__ == "__main__":
    main()
