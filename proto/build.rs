fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo:rerun-if-changed=howdah");
    let mut files = std::fs::read_dir("howdah")?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
    files.sort();
    tonic_prost_build::configure()
        .message_attribute("howdah.tasks.Stamp", "#[derive(PartialOrd, Ord)]")
        .message_attribute("howdah.tasks.Transaction", "#[derive(PartialOrd, Ord)]")
        .boxed("howdah.tasks.Request.kind.task")
        .boxed("howdah.tasks.Event.handback")
        .bytes(".")
        .compile_fds(protox::compile(files, ["."])?)?;
    Ok(())
}
