"""GRPO on a task of your own: answer in one short sentence that names the topic.

python scripts/examples/own_task.py
"""

import mlxcluster

TOPICS = ["rain", "bread", "trains", "owls", "chess", "the moon", "rivers", "tea", "maps", "bees"]
ASKS = ["Tell me about {}.", "What do you know about {}?", "Describe {}.", "Say a word on {}."]
ROWS = [{"prompt": ask.format(topic), "topic": topic} for topic in TOPICS for ask in ASKS]


def on_topic(completions, topic):
    return [float(word in text.lower()) for text, word in zip(completions, topic, strict=True)]


def brief(completions):
    return [-abs(len(text.split()) - 8) / 8 for text in completions]


if __name__ == "__main__":  # With local="mlx,torch", each rank imports this file for its rewards.
    run = mlxcluster.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        data=ROWS,
        reward=[on_topic, (brief, 0.5)],
        steps=12,
        max_tokens=32,
    )
    print(f"The adapter is in {run / 'latest' / 'adapters'}")
