from jaxconv.sweep import cli

if __name__ == "__main__":
    cli.run()
