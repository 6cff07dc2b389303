//! Every test that runs on a device, in one binary because linking is slow.
//!
//! To add a module, declare it and list its `tests()` below.

mod api;
mod attention_dropout;
mod bad_input;
mod conformance;
mod cpu_kernels;
mod cpu_products;
mod cpu_streams;
mod cpu_views;
mod cpu_windows;
mod cuda_attention;
mod cuda_convolutions;
mod cuda_driver;
mod cuda_graphs;
mod cuda_kernels;
mod cuda_libraries;
mod cuda_products;
mod cuda_traffic;
mod deferred;
mod derivatives;
mod dry;
mod encoders;
mod examples;
mod extremes;
mod files;
mod higher_operations;
mod host;
mod instruction_sets;
mod linalg;
mod lora;
mod memory;
mod models;
mod open;
mod operations;
mod parity;
mod quantized;
mod random;
mod scenarios;
mod sequences;
mod training;
mod values;
mod wgpu;
mod wgsl;

fn main() -> std::process::ExitCode {
    #[rustfmt::skip]
    let modules = [
        api::tests(),
        attention_dropout::tests(),
        bad_input::tests(),
        conformance::tests(),
        cpu_kernels::tests(),
        cpu_products::tests(),
        cpu_streams::tests(),
        cpu_views::tests(),
        cpu_windows::tests(),
        cuda_attention::tests(),
        cuda_convolutions::tests(),
        cuda_driver::tests(),
        cuda_graphs::tests(),
        cuda_kernels::tests(),
        cuda_traffic::tests(),
        cuda_libraries::tests(),
        cuda_products::tests(),
        deferred::tests(),
        derivatives::tests(),
        dry::tests(),
        encoders::tests(),
        examples::tests(),
        extremes::tests(),
        files::tests(),
        instruction_sets::tests(),
        linalg::tests(),
        lora::tests(),
        memory::tests(),
        models::tests(),
        open::tests(),
        operations::tests(),
        parity::tests(),
        higher_operations::tests(),
        host::tests(),
        quantized::tests(),
        random::tests(),
        scenarios::tests(),
        sequences::tests(),
        training::tests(),
        values::tests(),
        wgpu::tests(),
        wgsl::tests(),
    ];
    ebbtide_tests::run(modules)
}
