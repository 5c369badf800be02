"""Running the tower once for a window of several rows.

A row of long completions holds an image or two. For so few patches the tower's thousands of small kernels
leave a GPU waiting for the host, and every pass rewrites all of the tower's gradients. So the images of a
window are encoded together, with no activations kept. Once its last row has sent their gradient back, they
are encoded again and go backward together.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from omnigrpo.core.groups import Media

type Encode = Callable[[Sequence[Media]], Tensor]


def plan_windows(
    rows: Sequence[Sequence[Media]], encode: Encode, most_tokens: int, once: bool
) -> list[Encode]:
    """How each row gets its features. With `once`, an image that a window holds twice is encoded once."""
    windows: list[_Window] = []
    for media in rows:
        if not (windows and windows[-1].tokens_with(media) <= most_tokens):
            windows.append(_Window(encode, once))
        windows[-1].add(media)
    return [window if window.users > 1 else encode for window in windows for _ in range(window.rows)]


class _Window:
    def __init__(self, encode: Encode, once: bool) -> None:
        self._encode, self._once = encode, once
        self._images: dict[Hashable, Media] = {}
        self._features: dict[Hashable, Tensor] = {}
        self._gradients: dict[Hashable, Tensor] = {}
        self.rows = self.users = 0  # users are the rows with images
        self._forwards = self._backwards = 0

    def add(self, media: Sequence[Media]) -> None:
        self._images |= self._named(media)
        self.rows += 1
        self.users += bool(media)

    def tokens_with(self, media: Sequence[Media]) -> int:
        return sum(image.token_count for image in (self._images | self._named(media)).values())

    def __call__(self, media: Sequence[Media]) -> Tensor:
        if not self._features:
            with torch.no_grad():
                images = list(self._images.values())
                self._features = dict(zip(self._images, _split(self._encode(images), images), strict=True))
        features = torch.cat([self._features[self._name(image)] for image in media])
        self._forwards += 1
        if self._forwards == self.users:
            self._features = {}
        return _SendBack.apply(features.requires_grad_(), lambda gradient: self._receive(media, gradient))

    def _receive(self, media: Sequence[Media], gradient: Tensor) -> None:
        for image, own in zip(media, _split(gradient.float(), media), strict=True):
            self._gradients[self._name(image)] = self._gradients.get(self._name(image), 0) + own
        self._backwards += 1
        if self._backwards == self.users:
            total = torch.cat([self._gradients.pop(name) for name in self._images]).to(gradient.dtype)
            with torch.enable_grad():
                self._encode(list(self._images.values())).backward(total)

    def _name(self, image: Media) -> Hashable:
        return image.key if self._once else image

    def _named(self, media: Sequence[Media]) -> dict[Hashable, Media]:
        return {self._name(image): image for image in media}


class _SendBack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
        ctx.receive = receive
        return features.view_as(features)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None]:
        ctx.receive(gradient)
        return None, None


def _split(features: Tensor, media: Sequence[Media]) -> tuple[Tensor, ...]:
    return features.split([image.token_count for image in media])
