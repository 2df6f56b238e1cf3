"""The discounted kernel T = (1 − γ)P + γPT: the state's distribution after a geometric number of steps.

It does not depend on Φ, and the increment reward's value is Φ − TΦ for every Φ.
"""

import torch
from torch import Tensor, nn

from ctrl_rl.nn.networks import MLPSpec

EMBEDDING_SIZE = 32
OUTPUT_GAIN = 0.5
MASKED_LOGIT = -1e9


class Kernel(nn.Module):
    """T as a softmax over visited states, so that a row sums to 1 and Φ is evaluated at no other state.

    It is learned by contrastive TD (Zheng, Salakhutdinov and Eysenbach, 2024).

    Args:
        origin_size: Number of features of the state, and action if any, that T is conditioned on.
        destination_size: Number of features of a future state.
        mlp: The hidden layers of both embeddings.
    """

    def __init__(self, origin_size: int, destination_size: int, mlp: MLPSpec) -> None:
        super().__init__()
        self.origin = mlp.build_network(origin_size, EMBEDDING_SIZE, OUTPUT_GAIN)
        self.destination = mlp.build_network(destination_size, EMBEDDING_SIZE, OUTPUT_GAIN)

    def forward(self, origins: Tensor, anchor_embeddings: Tensor, anchor_values: Tensor) -> Tensor:
        """Apply T to a function that is given at anchors: an unbiased sample of the visited states.

        Args:
            origins: Shape (..., origin_size).
            anchor_embeddings: `destination` of the anchors' features, shape (anchor_count, EMBEDDING_SIZE).
            anchor_values: The function at the anchors, shape (anchor_count,).

        Returns:
            The function's expectation, shape (...).
        """
        return torch.softmax(self.origin(origins) @ anchor_embeddings.T, -1) @ anchor_values

    def compute_loss(
        self,
        origins: Tensor,
        next_origins: Tensor,
        destinations: Tensor,
        terminated: Tensor,
        gamma: Tensor | float,
    ) -> Tensor:
        """Return the cross-entropy of T against (1 − γ)P + γPT. Row i of each argument is of transition i.

        Args:
            origins: Features before the step, shape (batch_size, origin_size).
            next_origins: Features after the step, shape (batch_size, origin_size).
            destinations: Features of the next state, shape (batch_size, destination_size).
            terminated: 1 where the next state is terminal, and so absorbing, shape (batch_size,).
            gamma: The discount factor.
        """
        embeddings = self.destination(destinations).T
        logits = self.origin(origins) @ embeddings
        discount = gamma * (1 - terminated)
        # A transition's next state is a biased sample for its own row, so the bootstrap term excludes it.
        mask = MASKED_LOGIT * torch.eye(len(logits), device=logits.device)
        next_probabilities = torch.softmax(self.origin(next_origins) @ embeddings + mask, -1).detach()
        one_step_loss = -torch.log_softmax(logits, -1).diagonal()
        bootstrap_loss = -(next_probabilities * torch.log_softmax(logits + mask, -1)).sum(-1)
        return torch.lerp(one_step_loss, bootstrap_loss, discount).mean()
