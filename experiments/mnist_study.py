"""Run the four experiments of the MNIST study, and say which of the lecture's claims hold."""

import digit_distortion
import nine_to_zero
import robust_logistic
import tradeoff
from study import Study, run


def experiment(study: Study):
    claims = nine_to_zero.experiment(study) | digit_distortion.experiment(study)
    tradeoff.experiment(study)
    robust_logistic.experiment(study)
    for claim, holds in claims.items():
        verdict = "reproduced" if holds else "not reproduced"
        print(f"{claim:22}{study.pick('not judged in quick mode', verdict)}")


if __name__ == "__main__":
    run(experiment)
