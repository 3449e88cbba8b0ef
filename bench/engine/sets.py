"""`DistributionClassifier` beside a support vector machine on a set kernel."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import mf_scale as mf
from bench.common import print_table

NAMES = "musk1", "musk2", "elephant", "birds_brown_creeper", "ucsb_breast_cancer", "protein"


def load(name):
    folder = Path(find_spec("mil").origin).parent / "data" / "datasets" / "csv"
    groups = [
        rows.to_numpy(float)
        for _, rows in pd.read_csv(folder / f"{name}.csv", header=None).groupby(1)
    ]
    return [each[:, 2:] for each in groups], np.array([int(each[0, 0]) for each in groups])


def set_kernel(sets):
    """The mean of an RBF kernel over two sets' standardised rows, scaled to a unit diagonal."""
    rows = StandardScaler().fit_transform(np.concatenate(sets))
    starts = np.cumsum([0, *map(len, sets)])[:-1]
    sums = np.add.reduceat(
        [rbf_kernel(each, rows).sum(0) for each in np.split(rows, starts[1:])], starts, axis=1
    )
    return sums / np.sqrt(np.outer(sums.diagonal(), sums.diagonal()))


def accuracy(names=NAMES, repeats=1, load=load, splits=10):
    rows = []
    for name in names:
        sets, labels = load(name)
        folds = [
            fold
            for seed in range(repeats)
            for fold in StratifiedKFold(splits, shuffle=True, random_state=seed).split(
                labels, labels
            )
        ]
        own = cross_val_score(mf.DistributionClassifier(), sets, labels, cv=folds)
        peer = cross_val_score(SVC(C=10, kernel="precomputed"), set_kernel(sets), labels, cv=folds)
        rows.append([name, len(sets), sets[0].shape[1], f"{own.mean():.1%}", f"{peer.mean():.1%}"])
    print_table(["Data", "Sets", "Columns", "mf_scale", "SVM"], rows)
