"""Which models get the training, and what becomes of their optimizers, schedulers and scalers."""

import pytest

from .conftest import BAD, FIXED, MODEL, OPTIMIZER, RESUME, TRAIN

pytestmark = pytest.mark.gpu
SCHEDULED = "for at in range(8): train(model, optimizer, [at]); rates.append(optimizer.param_groups[0]['lr']); {}"
SCHEDULERS = "from torch.optim.lr_scheduler import *; rates = []"
FIT = """
def fit(batches):
    net = make(); opt = adam(net); train(net, opt, batches)
    return steps(opt)
"""


@pytest.mark.parametrize(("kind", "keeps_state"), [("Adam", True), ("Rprop", False)])
def test_a_grown_table_keeps_its_rows(story, kind, keeps_state):
    optimizer = f"optimizer = torch.optim.{kind}(model.parameters(), 0.1)"
    story.fail(FIXED + "; x[5, 0] = 10", MODEL, optimizer, TRAIN)
    story.run(RESUME, "trained = model", "model = make(11, seed=2)", optimizer)
    said = story.run(f"{RESUME} 1")
    assert "`0.weight` grew" in said and ("starts anew" in said) != keeps_state
    assert story["torch.equal(model[0].weight, torch.cat([trained[0].weight, make(11, seed=2)[0].weight[10:]]))"]
    if keeps_state:
        assert story["[bool(row.any()) for row in optimizer.state[model[0].weight]['exp_avg'][9:]]"] == [True, False]
    story.run(TRAIN)
    assert story["[steps(optimizer), int(optimizer.state[model[1].bias]['step'])]"] == [13 if keeps_state else 8, 13]


@pytest.mark.parametrize(
    ("model", "why"),
    [
        ("model = make(width=5)", "`0.weight` had the shape [10, 4], and now has [10, 5]"),
        ("model = make(); model.append(nn.Linear(3, 3).cuda())", "it now has `2.bias`, `2.weight`"),
        ("model = make(); train(model, adam(model), [0])", "you have trained it since the restart, for 1 step"),
    ],
)
def test_all_of_a_model_goes_in_or_none(story, model, why):
    head = "head = model[1]"
    story.fail(BAD, MODEL, head, OPTIMIZER, TRAIN)
    story.run(RESUME, FIXED, model, head, OPTIMIZER, "twin = copy.deepcopy(model)")
    assert why in story.run(TRAIN, "train(twin, adam(twin), range(8))")
    assert story["[steps(optimizer), same(model, twin)]"] == [8, True]


@pytest.mark.long
def test_tables_stay_the_users(story):
    def model(ids, size):
        return f"""{MODEL}; model.register_buffer('ids', torch.tensor({ids}).cuda())
model.register_buffer('mask', torch.ones({size}, {size}).tril().cuda())"""

    story.fail(BAD, model([0, 7], 2), OPTIMIZER, TRAIN)
    assert "your own `ids` stayed" in story.run(RESUME, FIXED, model([0, 1], 3), OPTIMIZER, TRAIN)
    assert story["[model.ids.tolist(), model.mask.sum().item(), steps(optimizer)]"] == [[0, 1], 6, 13]


def test_an_ema_and_a_best_copy_go_in_but_a_new_teacher_stays(story):
    cell = """
        teacher = make(seed=SEED); ema = copy.deepcopy(model)
        for at in range(COUNT):
            train(model, optimizer, [at]); teacher(x.cuda())
            for mean, weight in zip(ema.parameters(), model.parameters()): mean.data.lerp_(weight.data, 0.5)
            if at == 2: best.load_state_dict(model.state_dict())
    """
    story.fail(BAD, MODEL, OPTIMIZER, "best = make(); SEED, COUNT = 2, 8", cell)
    story.run(RESUME, "mean = copy.deepcopy(ema)", FIXED, MODEL, OPTIMIZER, "best = make(); SEED, COUNT = 3, 1")
    story.run("expected = mean[1].bias.detach().clone()", cell)
    assert story["torch.equal(ema[1].bias, expected.lerp(model[1].bias, 0.5))"]
    assert story["[same(teacher, make(seed=3)), same(best, by_hand(3))]"] == [True, True]


@pytest.mark.parametrize(("folds", "taken"), [("[range(8), range(4)]", [13, 4]), ("[range(4), range(8)]", [4, 8])])
@pytest.mark.long
def test_a_local_model_gets_its_own_training_and_no_other_folds(story, folds, taken):
    loop = f"results = []\nfor batches in {folds}: results.append(fit(batches))"
    story.fail(BAD, FIT, loop)
    said = story.run(RESUME, FIXED, loop)
    assert story["results"] == taken and ("as folds do" in said) == (taken == [4, 8])


@pytest.mark.long
def test_folds_that_reset_one_model_get_no_training(story):
    loop = """
        for batches in (range(4), range(8)):
            model.load_state_dict(make().state_dict()); train(model, adam(model), batches)
            results.append(copy.deepcopy(model.state_dict()))
    """
    story.fail(BAD, MODEL, "results = []", loop)
    assert "as folds do" in story.run(RESUME, FIXED, "results = []", loop)
    assert story["torch.equal(results[0]['1.bias'], by_hand(4)[1].bias)"]


@pytest.mark.long
def test_a_new_optimizer_for_each_epoch_is_no_fold(story):
    loop = "for batches in (range(4), range(8)): train(model, torch.optim.SGD(model.parameters(), 0.1), batches)"
    story.fail(BAD, MODEL, loop)
    assert "went into `model` (from step 9)" in story.run(RESUME, FIXED, MODEL, loop)


@pytest.mark.long
def test_a_loop_variable_does_not_mix_up_models(story):
    build = "models = {}\nfor seed in (1, 2): model = models[seed] = make(seed=seed)"
    story.fail(BAD, build, "for model in models.values(): train(model, adam(model), range(8))")
    story.run("import copy, torch; from torch import nn", RESUME, build, f"{RESUME} 1")
    assert story["[same(models[1], by_hand(5)), same(models[2], make(seed=2))]"] == [True, True]


@pytest.mark.parametrize(
    "alias", ["for last in ({}).parameters(): pass", "for last in [{}]: pass"], ids=["a weight", "a model"]
)
@pytest.mark.long
def test_a_loop_variable_does_not_lead_training_into_a_new_model(story, alias):
    story.fail(BAD, MODEL, alias.format("model"), OPTIMIZER, TRAIN)
    story.run(RESUME, FIXED, MODEL, "teacher = make(seed=2)", alias.format("teacher"), OPTIMIZER, TRAIN)
    assert story["[same(teacher, make(seed=2)), same(model, by_hand(5, 8))]"] == [True, True]


@pytest.mark.long
def test_a_model_with_a_new_name_is_told_so(story):
    story.fail(BAD, MODEL, OPTIMIZER, ("main", TRAIN))
    said = story.run(RESUME, FIXED, "net = make(); opt = adam(net)", ("main", "train(net, opt, range(8))"))
    assert "`net` trains without any saved training" in said and story["same(net, by_hand(8))"]


@pytest.mark.long
def test_a_baseline_that_was_trained_again_stays(story):
    baseline = "baseline = make(); train(baseline, adam(baseline), range({}))"
    story.fail(BAD, baseline.format(4), MODEL, OPTIMIZER, TRAIN)
    story.run(RESUME, FIXED, baseline.format(2), MODEL, OPTIMIZER, TRAIN)
    assert story["[same(baseline, by_hand(2)), steps(optimizer)]"] == [True, 13]


@pytest.mark.long
def test_a_tensor_that_is_trained_by_itself(story):
    build = "scale = torch.ones(3, device='cuda', requires_grad=True); optimizer = torch.optim.Adam([scale], 0.1)"
    cell = "train(lambda ids: scale * ids[:, None], optimizer, batches)"
    story.fail(BAD, build, "batches = range(8)", cell)
    story.run(RESUME, "trained = scale.tolist()", FIXED, build, "batches = [0]")
    assert "went into `scale` (from step 5)" in story.run(cell)
    assert story["[scale.tolist() == trained, steps(optimizer)]"] == [True, 5]  # the untrained gradient was dropped


@pytest.mark.long
def test_state_follows_a_model_that_moves_to_the_gpu_later(story):
    on_cpu, cell = "model = make().cpu(); optimizer = adam(model)", f"model.cuda(); {TRAIN}"
    story.fail("%config CudaDoctor.checkpoint_seconds = 30", FIXED, on_cpu, cell, BAD, cell)
    story.run(RESUME, FIXED, on_cpu, cell)
    assert story["same(model, by_hand(8, 8))"]


@pytest.mark.long
def test_another_kind_of_optimizer_starts_anew(story):
    story.fail(BAD, MODEL, OPTIMIZER, TRAIN)
    said = story.run(RESUME, FIXED, MODEL, "optimizer = torch.optim.Adagrad(model.parameters())", TRAIN)
    assert "the saved optimizer was a `Adam`" in said and story["steps(optimizer)"] == 8


@pytest.mark.versions
@pytest.mark.parametrize(
    "scheduler",
    [
        "StepLR(optimizer, 2, 0.5)",
        "LambdaLR(optimizer, lambda step: step / 20)",
        "CosineAnnealingLR(optimizer, 20)",
        "SequentialLR(optimizer, [LinearLR(optimizer, 0.1, total_iters=3), ExponentialLR(optimizer, 0.9)], [3])",
        "ChainedScheduler([ConstantLR(optimizer, 0.5, 7), ExponentialLR(optimizer, 0.9)])",
    ],
)
def test_a_lower_rate_wins_and_the_schedule_goes_on(story, scheduler):
    cells = SCHEDULERS, f"scheduler = {scheduler}", SCHEDULED.format("scheduler.step()")
    lower = "optimizer = adam(model, 0.01)"
    story.fail(BAD, MODEL, OPTIMIZER, *cells)
    assert "outruns" in story.run(RESUME, FIXED, MODEL, lower, *cells, "resumed = rates")
    story.run(lower, *cells, cells[-1])
    assert story["resumed"] == pytest.approx(story["rates[5:13]"])


@pytest.mark.long
def test_a_new_scheduler_does_not_lower_a_restored_rate_twice(story):
    cells = SCHEDULERS, "scheduler = StepLR(optimizer, 2, 0.5)", SCHEDULED.format("scheduler.step()")
    story.fail(BAD, MODEL, OPTIMIZER, *cells)
    story.run(RESUME, FIXED, *cells)
    assert story["rates[:2]"] == [0.025, 0.0125]


@pytest.mark.parametrize(("rate", "first"), [(0.1, 0.1 / 2**4), (0.02, 0.02)])
@pytest.mark.long
def test_a_plateau_keeps_its_rate_unless_the_user_chose_another(story, rate, first):
    cells = SCHEDULERS, "scheduler = ReduceLROnPlateau(optimizer, 'min', 0.5, 0)", SCHEDULED.format("scheduler.step(1)")
    story.fail(BAD, MODEL, OPTIMIZER, *cells)
    story.run(RESUME, FIXED, MODEL, f"optimizer = adam(model, {rate})", *cells)
    assert story["rates[:2]"] == [first, first / 2]


@pytest.mark.parametrize("is_rebuilt", [True, False])
@pytest.mark.long
def test_one_cycle_is_held_at_its_last_step(story, is_rebuilt):
    build = MODEL, OPTIMIZER, SCHEDULERS, "scheduler = OneCycleLR(optimizer, 0.1, total_steps=8)"
    story.fail(BAD, *build, SCHEDULED.format("scheduler.step()"))
    story.run(RESUME, FIXED, *build * is_rebuilt, SCHEDULED.format("scheduler.step()"))
    story.run("torch.save(scheduler.state_dict(), 's.pt'); torch.load('s.pt')")
    assert story["[scheduler.last_epoch, rates[-1] == rates[-2] < 1e-5]"] == [7, True]


@pytest.mark.long
def test_a_scaler_in_a_function(story):
    main = """
        def main():
            net = make(); opt = torch.optim.AdamW(net.parameters(), fused=True)
            scaler = torch.amp.GradScaler(init_scale=2, growth_interval=2)
            for at in range(8):
                opt.zero_grad(); scaler.scale(F.cross_entropy(net(x[at].cuda()), y[at].cuda())).backward()
                scaler.step(opt); scaler.update()
            return scaler.get_scale(), steps(opt)
    """
    story.fail(BAD, main, "result = main()")
    story.run(RESUME, FIXED, "result = main()")
    assert story["result"] == [2 * 2**6, 13]


@pytest.mark.long
@pytest.mark.parametrize("compiled", ["model", "function"])
def test_compiled_code(story, compiled):
    build = {
        "model": "net = torch.compile(model, backend='eager')",
        "function": "net = torch.compile(lambda ids: model(ids), backend='eager', fullgraph=True)",
    }[compiled]
    cell = "import warnings\nwith warnings.catch_warnings():\n    warnings.simplefilter('error')\n    train(net, optimizer, range(8))"
    story.fail(BAD, MODEL, OPTIMIZER, build, "net(x[0].cuda())", cell)
    story.run(RESUME, FIXED, MODEL, OPTIMIZER, build, "net(x[0].cuda())", cell)
    story.run(f"twin = make(); train(twin, adam(twin), [*range(5), *range({int(compiled == 'function')}, 8)])")
    assert story["same(model, twin)"]
