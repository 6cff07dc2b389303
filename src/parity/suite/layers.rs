//! Cases for the kernels that work on rows and channels: softmax, norms and cross-entropy, each with
//! its gradient.

use super::case::{Cases, F32, dims, floats_if_first};
use super::inputs::View;
use crate::parity::Tolerance;
use crate::{CrossEntropyOptions, Reduce, Tensor};

/// `[rows, len]`, on both sides of warp and workgroup sizes, and each past 65,535.
const ROWS: [[usize; 2]; 9] =
    [[5, 67], [3, 3], [9, 31], [4, 32], [300, 5], [3, 257], [2, 1025], [2, 4100], [1, 66_000]];

pub(super) fn add(cases: &mut Cases) {
    softmax(cases);
    norm(cases);
    batch_norm(cases);
    cross_entropy(cases);
}

fn softmax(cases: &mut Cases) {
    cases.group("softmax");
    for (position, shape) in ROWS.into_iter().enumerate() {
        let dtypes = floats_if_first(position);
        cases.close(dims(&shape), dtypes, shape[1], move |x| {
            x.with_grads([x.any(&shape)?], |[x]| x.softmax(1))
        });
        cases.close(format!("{} log", dims(&shape)), dtypes, shape[1], move |x| {
            x.with_grads([x.any(&shape)?], |[x]| x.log_softmax(1))
        });
    }
    cases.close("66,000 rows", F32, 2, |x| x.any(&[66_000, 2])?.softmax(1));
    cases.close("rows of one", F32, 1, |x| x.any(&[3, 1])?.softmax(1));
    cases.close("large values", F32, 70, |x| x.between(&[5, 70], 990.0, 1010.0)?.softmax(1));
    cases.close("infinities and nan", F32, 3, |x| {
        let hidden = f64::NEG_INFINITY;
        let values = x.among(&[100, 3], &[hidden, hidden, hidden, 0.5, -1.0, f64::NAN])?;
        Ok([values.softmax(1)?, values.log_softmax(1)?])
    });
    for view in View::ALL {
        cases.close(format!("{view:?}"), F32, 36, move |x| {
            let values = x.view(&[3, 7, 36], view)?;
            Ok([values.softmax(2)?, values.softmax(1)?])
        });
    }
}

fn norm(cases: &mut Cases) {
    cases.group("norm");
    for (position, shape @ [rows, len]) in ROWS.into_iter().enumerate() {
        let (dtypes, terms) = (floats_if_first(position), rows.max(len));
        cases.close(format!("layer {}", dims(&shape)), dtypes, terms, move |x| {
            let inputs = [x.any(&shape)?, x.any(&[len])?, x.any(&[len])?];
            x.with_grads(inputs, |[x, weight, bias]| x.layer_norm(Some(&weight), Some(&bias), 1e-5))
        });
        cases.close(format!("rms {}", dims(&shape)), dtypes, terms, move |x| {
            let inputs = [x.any(&shape)?, x.any(&[len])?];
            x.with_grads(inputs, |[x, weight]| x.rms_norm(Some(&weight), 1e-5))
        });
    }
    cases.close("layer with no weight, offset", F32, 36, |x| {
        x.with_grads([x.view(&[7, 36], View::Offset)?], |[x]| x.layer_norm(None, None, 0.1))
    });
    cases.close("rms of 66,000 rows", F32, 66_000, |x| {
        let inputs = [x.any(&[66_000, 2])?, x.any(&[2])?];
        x.with_grads(inputs, |[x, weight]| x.rms_norm(Some(&weight), 0.1))
    });
    for (position, shape) in [[2, 6, 35], [1, 4, 2500], [70, 2, 17]].into_iter().enumerate() {
        let (name, each) = (format!("group {}", dims(&shape)), [shape[1]]);
        cases.close(name, floats_if_first(position), shape[1] * shape[2], move |x| {
            x.any(&shape)?.group_norm(2, Some(&x.any(&each)?), Some(&x.any(&each)?), 1e-5)
        });
    }
    // The mean itself is rounded to 1e-3, but the sum-of-squares formula would be wholly wrong.
    cases.within(Tolerance::default().relative(2e-3), "layer with a large mean", F32, |x| {
        x.between(&[3, 300], 9998.0, 10_002.0)?.layer_norm(None, None, 1e-5)
    });
}

fn batch_norm(cases: &mut Cases) {
    cases.group("batch_norm");
    let shapes = [[4, 3, 35], [9, 70, 1], [1, 2, 1025], [300, 2, 3], [2, 1, 35_000]];
    for (position, shape @ [batch, channels, size]) in shapes.into_iter().enumerate() {
        cases.close(dims(&shape), floats_if_first(position), batch * size, move |x| {
            let inputs = [x.between(&shape, 1.0, 5.0)?, x.any(&[channels])?, x.any(&[channels])?];
            let mut statistics = Vec::new();
            let outputs = x.with_grads(inputs, |[x, weight, bias]| {
                let (y, mean, variance) = x.batch_norm_train(Some(&weight), Some(&bias), 1e-5)?;
                statistics = vec![mean, variance];
                Ok(y)
            })?;
            Ok([outputs, statistics].concat())
        });
    }
    cases.close("variance with a large mean", F32, 1200, |x| {
        Ok(x.between(&[4, 2, 300], 98.0, 102.0)?.batch_norm_train(None, None, 1e-5)?.2)
    });
}

fn cross_entropy(cases: &mut Cases) {
    cases.group("cross_entropy");
    let each = || CrossEntropyOptions::new().reduction(Reduce::None);
    for (position, shape @ [rows, classes]) in ROWS.into_iter().enumerate() {
        cases.close(dims(&shape), floats_if_first(position), classes, move |x| {
            let target = x.indices(&[rows], classes)?;
            x.with_grads([x.any(&shape)?], |[logits]| logits.cross_entropy(&target, each()))
        });
    }
    cases.close("smoothed, with an ignored class", F32, 40, move |x| {
        let (target, options) = (x.indices(&[40], 5)?, each().label_smoothing(0.1).ignore_index(2));
        x.with_grads([x.any(&[40, 5])?], |[logits]| logits.cross_entropy(&target, options))
    });
    cases.close("impossible classes", F32, 70, move |x| {
        let logits = Tensor::cat(&[x.any(&[6, 3])?, x.among(&[6, 67], &[f64::NEG_INFINITY])?], 1)?;
        logits.cross_entropy(&x.indices(&[6], 3)?, each())
    });
    cases.close("66,000 rows", F32, 2, move |x| {
        x.any(&[66_000, 2])?.cross_entropy(&x.indices(&[66_000], 2)?, each())
    });
}
