terraform {
  required_providers {
    kubernetes = { source = "hashicorp/kubernetes" }
  }
}

# The provider reads the cluster's address from the file in KUBE_CONFIG_PATH.
provider "kubernetes" {}

variable "namespace" { default = "default" }
variable "class" { default = "headroom" }
variable "size" { default = "1G" }

# Set this only for a class whose volumeBindingMode is Immediate. On any other, the claim waits for a pod.
variable "wait_until_bound" { default = false }

resource "kubernetes_persistent_volume_claim_v1" "data" {
  metadata {
    name      = "data"
    namespace = var.namespace
  }
  spec {
    storage_class_name = var.class
    access_modes       = ["ReadWriteOnce"]
    resources {
      requests = { storage = var.size }
    }
  }
  wait_until_bound = var.wait_until_bound

  # The provider replaces a claim whose size is lowered, and that would delete the data.
  lifecycle {
    prevent_destroy = true
  }
}
