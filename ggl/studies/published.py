"""Figures from *Gaussian Glasses* (Astrom, Zhu and Gaitskell), in percent, for CLIP ViT-B/16."""

TABLE_1 = {  # top-1, top-3 and top-5 on COD10K
    "classifier": (44.57, 68.51, 77.00),
    "base": (11.40, 26.60, 35.98),
    "paper-rl": (14.51, 32.18, 41.07),
    "paper-sft": (25.32, 45.95, 56.07),
}
PROMPTS = {
    "empty": "",
    "de-camouflage": "De-camouflage the animal",
    "sharpen": "Increase edge sharpness and contrast of the camouflaged animal",
    "enhance": "Enhance the visibility of the camouflaged animal",
    "oracle": "oracle",
}
AT_SEVERITY_5 = {  # top-1
    "cifar10-c": {
        "contrast": 62.0,
        "elastic_transform": 56.0,
        "gaussian_blur": 69.0,
        "gaussian_noise": 43.0,
        "glass_blur": 43.0,
        "impulse_noise": 61.0,
        "jpeg_compression": 60.0,
        "motion_blur": 70.0,
        "pixelate": 58.0,
        "shot_noise": 48.0,
        "speckle_noise": 50.0,
    },
    "imagenet-c": {
        "elastic_transform": 29.7,
        "fog": 25.1,
        "frost": 39.3,
        "gaussian_noise": 14.1,
        "glass_blur": 10.1,
        "impulse_noise": 8.9,
        "jpeg_compression": 38.2,
        "motion_blur": 36.5,
        "pixelate": 28.4,
        "shot_noise": 16.6,
        "snow": 35.9,
        "zoom_blur": 31.8,
    },
}
MEAN_OF_15 = {"cifar10-c": 61.16, "imagenet-c": 24.51}  # from BATCLIP (Maharana et al., 2025)
