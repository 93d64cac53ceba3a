_target_: recsys.training.muon.Muon
