"""Models, written for one device. `recsys.models.layers` has the parts for one's own."""

from recsys.models.base import Inputs, Model, RetrievalModel
from recsys.models.counting import EASE, Covisitation, Trending
from recsys.models.dcn_v2 import DCNv2
from recsys.models.deepfm import DeepFM
from recsys.models.din import DIN
from recsys.models.dlrm import DLRM
from recsys.models.final_mlp import FinalMLP
from recsys.models.final_net import FinalNet
from recsys.models.fm import FM
from recsys.models.hstu import HSTU
from recsys.models.logistic_regression import LogisticRegression
from recsys.models.mlp_ensemble import MLPEnsemble
from recsys.models.mmoe import MMoE
from recsys.models.sasrec import SASRec
from recsys.models.two_tower import TwoTower
from recsys.models.wide_and_deep import WideAndDeep

__all__ = [
    "DIN",
    "DLRM",
    "EASE",
    "FM",
    "HSTU",
    "Covisitation",
    "DCNv2",
    "DeepFM",
    "FinalMLP",
    "FinalNet",
    "Inputs",
    "LogisticRegression",
    "MLPEnsemble",
    "MMoE",
    "Model",
    "RetrievalModel",
    "SASRec",
    "Trending",
    "TwoTower",
    "WideAndDeep",
]
