"""Simulated embeddings of families, whose kinship and appearance groups are known."""

import numpy as np

from kinbase.matching.labeled_embeddings import LabeledEmbeddings

EMBEDDING_SIZE = 64
# Three appearance groups. The rarer a group is, the further its mean lies from the others.
GROUP_PROBABILITIES = [0.8, 0.12, 0.08]
GROUP_MEANS = np.random.default_rng(9).normal(size=(3, EMBEDDING_SIZE)) * [[0.3], [1.2], [1.3]]


def simulate_families(seed, family_count, photo_count):
    """Return each family's group, and embeddings of shape (family, member, photo, D).

    Member 1 is the child of member 0, and member 2 is a much less similar grandchild.
    """
    rng = np.random.default_rng(seed)
    groups = rng.choice(3, family_count, p=GROUP_PROBABILITIES)
    inherited = [[0.6], [0.6], [0.2]] * rng.normal(size=(family_count, 1, EMBEDDING_SIZE))
    individual = [[0.8], [0.8], [0.98]] * rng.normal(size=(family_count, 3, EMBEDDING_SIZE))
    members = GROUP_MEANS[groups][:, None] + inherited + individual
    noise = rng.normal(size=(family_count, 3, photo_count, EMBEDDING_SIZE))
    return groups, (members[:, :, None] + noise).astype(np.float32)


def label_families(embeddings):
    """Flatten and label the embeddings that `simulate_families` returns."""
    family_count, member_count, photo_count, _ = embeddings.shape
    member_labels = np.arange(family_count * member_count).repeat(photo_count)
    return LabeledEmbeddings(
        embeddings.reshape(-1, EMBEDDING_SIZE), member_labels // member_count, member_labels
    )


def simulate_photos(person_embeddings, photo_count, rng):
    """Return `photo_count` consecutive noisy copies of each person's embedding."""
    embeddings = person_embeddings.repeat(photo_count, 0)
    return (embeddings + rng.normal(size=embeddings.shape)).astype(np.float32)
