"""Other libraries' models by name, and how far Plait's results lie from PyTorch's on them."""

import copy

import torch

import plait

# The models that the PyTorch back end is timed on.
_TWENTY = """
    resnet18 densenet121 efficientnet_b0 tf_efficientnetv2_b0 mobilenetv3_large_100 regnety_008
    ghostnet_100 inception_v3 nf_resnet26 resnest14d resnetv2_50d_gn convnext_atto convnextv2_atto
    mobilevit_xxs vit_tiny_patch16_224 swin_tiny_patch4_window7_224 efficientformer_l1
    mixer_s32_224 poolformer_s12 edgenext_xx_small
"""
TWENTY = _TWENTY.split()
OTHERS = [f"transformers/{x}" for x in ("ResNet", "ViT", "Dinov2")] + [
    "smp/Unet",
    "smp/DeepLabV3Plus",
]
# Of each module of timm and torchvision, the classifier with the fewest parameters.
_TIMM = """
    beit_base_patch16_224 cait_xxs24_224 coat_tiny convit_tiny convmixer_768_32
    convnext_zepto_rms cpubone_nano crossvit_tiny_240 cs3darknet_focus_s csatv2 cspnext_tiny
    davit_tiny deepseek_vit_412m deit_tiny_patch16_224 densenet121 dla46x_c dpn48b
    eca_botnext26ts_256 edgenext_xx_small efficientformer_l1 efficientformerv2_s0
    efficientvim_m1 efficientvit_b0 efficientvit_m0 emo_1m ese_vovnet19b_slim_dw fasternet_t0
    fastvit_t8 focalnet_tiny_srf gcvit_xxtiny gemma4_vit_167m ghostnet_050 gmlp_ti16_224
    hardcorenas_b hgnetv2_b0 hiera_tiny_224 hrnet_w18_small iformer_t inception_next_atto
    inception_resnet_v2 inception_v3 inception_v4 lcnetv2_small legacy_seresnet18
    legacy_xception levit_128s lowformer_b0 mambaout_femto maxvit_pico_rw_256 mobilenetv2_035
    mobilenetv3_small_050 mobilenetv5_base mobileone_s1 mobilevit_xxs mvitv2_tiny
    naflexvit_base_patch16_parfac_gap nasnetalarge nest_tiny nextvit_small nf_regnet_b0
    pit_ti_224 pnasnet5large poolformerv2_s12 pvt_v2_b0 qwen3_vit_88m rdnet_tiny regnetx_002
    repghostnet_050 repvit_m1 res2next50 resnest14d resnet10t resnetv2_18 rexnet_100
    sam2_hiera_tiny samvit_base_patch16_224 selecsls42 sequencer2d_s shvit_s1 skresnet18
    starnet_s050 swiftformer_xs swin_tiny_patch4_window7_224 swinv2_cr_tiny_224
    swinv2_tiny_window16_256 tiny_vit_5m_224 tinynext_t tnt_s_legacy_patch16_224 tresnet_m
    twins_svt_small vgg11 visformer_tiny vit_srelpos_small_patch16_224 vit_tiny_patch16_224
    vit_tiny_patch16_dinov3_qkvb vit_tiny_r_s16_p8_224 vitamin_small_224 volo_d1_224 xception41p
    xcit_nano_12_p8_224
"""
_TORCHVISION = """
    alexnet convnext_tiny densenet121 efficientnet_b0 googlenet inception_v3 maxvit_t mnasnet0_5
    mobilenet_v2 mobilenet_v3_small regnet_y_400mf resnet18 shufflenet_v2_x0_5 squeezenet1_1
    swin_t vgg11 vit_b_16
"""
FAMILIES = [*_TIMM.split(), *(f"torchvision/{name}" for name in _TORCHVISION.split())]
_SMALL_TRANSFORMER = {"hidden_size": 96, "num_hidden_layers": 3, "num_attention_heads": 3}


def create(name, classes=10):
    """The model, and the side of its usual images. A name without a library is timm's."""
    library, _, name = name.rpartition("/")
    if library == "torchvision":
        import torchvision

        settings = {"init_weights": True} if name in ("googlenet", "inception_v3") else {}
        model = torchvision.models.get_model(name, num_classes=classes, **settings)
        return model, 299 if name == "inception_v3" else 224
    if library == "transformers":
        import transformers

        settings = {} if name == "ResNet" else _SMALL_TRANSFORMER
        config = getattr(transformers, f"{name}Config")(num_labels=classes, **settings)
        return getattr(transformers, f"{name}ForImageClassification")(config), 224
    if library == "smp":
        import segmentation_models_pytorch as smp

        return getattr(smp, name)("resnet18", encoder_weights=None, classes=classes), 224
    import timm

    model = timm.create_model(name, num_classes=classes)
    return model, model.pretrained_cfg["input_size"][-1]


def tensors_of(output):
    return [x for x in torch.utils._pytree.tree_leaves(output) if isinstance(x, torch.Tensor)]


def unsettled(model):
    """Without dropout, and with every parameter and statistic random.

    A new model hides faults behind gammas of 0 and tiny layer scales.
    """
    for module in model.modules():
        for name in "p", "dropout", "drop_prob", "drop_rate", "attention_dropout":
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    with torch.no_grad():
        for own in model.parameters():
            is_filter = own.squeeze().ndim > 1
            spread = own[0].numel() ** -0.5 if is_filter else 0.2
            own.add_(torch.randn_like(own) * spread * (0.5 if is_filter else 1))
        for name, own in model.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                own.add_(torch.rand_like(own) * 0.3)
    return model


def least_side(model, usual):
    """A small size that the model takes, so that checks are quick."""
    for side in 64, 128, 126:
        try:
            with torch.no_grad():
                for mode in True, False:
                    copy.deepcopy(model).train(mode)(torch.zeros(2, 3, side, side))
        except Exception:  # Each model refuses a size in its own way.
            continue
        return side
    return usual


def pytorch_results(model, call, x):
    """Outputs of inference and training, gradients and buffers, by name."""
    with torch.no_grad():
        model.eval()
        found = {f"inference {n}": y for n, y in enumerate(tensors_of(call(x)))}
    model.train()
    outputs = tensors_of(call(x))
    torch.autograd.backward(outputs, list(map(_seed, outputs)))
    found |= {f"training {n}": y.detach() for n, y in enumerate(outputs)}
    found |= {f"gradient {n}": p.grad for n, p in model.named_parameters() if p.grad is not None}
    return found | {f"state {n}": y for n, y in model.state_dict().items()}


def _seed(y):
    return torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype)


def compiled_results(model, x, **options):
    torch.compiler.reset()
    return pytorch_results(model, torch.compile(model, backend="plait", options=options), x)


def converted_results(model, x):
    """Through `from_torch`, made at another batch size. A step at rate 0 moves the statistics."""
    module = plait.from_torch(model, x[:1])
    found = {"inference 0": module(x.numpy())}
    found["training 0"] = y = module(x.numpy(), training=True)
    dy = _seed(torch.from_numpy(y)).numpy()
    net = plait.Network(module, loss=lambda y, dy: (y * dy).sum(), optimizer=plait.optim.SGD(1.0))
    before = module.state_dict()
    net.step(x.numpy(), dy)
    after, trained = module.state_dict(), module.parameters()
    found |= {f"gradient {n}": before[n] - after[n] for n in trained}
    found |= {f"state {n}": before[n] if n in trained else after[n] for n in after}
    return plait.to_torch(found)


def errors(found, exact):
    """Each tensor's largest error over its largest value.

    Some gradients, such as that of a bias before a batch norm, are 0 but for rounding. So no
    gradient's scale counts as less than a thousandth of the largest one's.
    """
    scales = {name: _largest(y.double().nan_to_num(0, 0, 0)) for name, y in exact.items()}
    least = 1e-3 * max(scale for name, scale in scales.items() if name.startswith("gradient"))
    scales |= {n: max(scale, least) for n, scale in scales.items() if n.startswith("gradient")}
    gaps = ((n, (found[n].double() - y.double())[found[n] != y]) for n, y in exact.items())
    return {name: _largest(gap) / (scales[name] or 1) for name, gap in gaps}


def _largest(x):
    return float(x.abs().max()) if x.numel() else 0.0


def worst(found, exact):
    """NaN counts as the largest error."""
    return max(
        (error if error == error else float("inf"), name)
        for name, error in errors(found, exact).items()
    )
