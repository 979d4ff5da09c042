"""What the two training examples learn: in which quarter of a noisy image a bright square is."""

import numpy as np

EXAMPLES, BATCH_SIZE, EPOCHS, LR = 250, 32, 3, 0.2

_random = np.random.RandomState(0)
LABELS = _random.randint(4, size=EXAMPLES)
IMAGES = _random.normal(0, 0.3, (EXAMPLES, 8, 8, 2)).astype(np.float32)  # Channels last.
for image, label in zip(IMAGES, LABELS, strict=True):
    image[label // 2 * 4 :, label % 2 * 4 :][:4, :4] += 1
