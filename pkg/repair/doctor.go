package repair

import (
	"cmp"
	"fmt"
	"slices"

	core "k8s.io/api/core/v1"

	"github.com/headroom-csi/headroom/pkg/driver"
	"github.com/headroom-csi/headroom/pkg/size"
)

// Diagnosis is the result of `doctor`.
type Diagnosis struct {
	Findings  []Finding `json:"findings"`
	Unchecked []string  `json:"unchecked,omitempty"`
}

// Finding is one thing that is wrong.
type Finding struct {
	Check   string `json:"check"`
	Object  string `json:"object"`
	Problem string `json:"problem"`
	Fix     string `json:"fix,omitempty"`
	// Advice does not change the exit code.
	Advice bool `json:"advice,omitempty"`
}

// Healthy reports whether everything was checked, and nothing but advice was found.
func (d Diagnosis) Healthy() bool {
	return len(d.Unchecked) == 0 && !slices.ContainsFunc(d.Findings, func(f Finding) bool { return !f.Advice })
}

type doctor struct {
	*Cluster
	namespace string
	findings  []Finding
}

func (d *doctor) find(check, object, problem, fix string) {
	d.findings = append(d.findings, Finding{Check: check, Object: object, Problem: problem, Fix: fix})
}

// Diagnose checks the cluster, and the claims and pods of a namespace, or with "" of all.
func (c *Cluster) Diagnose(namespace string) Diagnosis {
	d := &doctor{Cluster: c, namespace: namespace, findings: []Finding{}}
	d.checkControllers()
	d.checkClasses()
	d.checkNodes()
	d.checkPools()
	d.checkPVs()
	d.checkClaims()
	d.checkLimits()
	d.checkPods()
	return Diagnosis{d.findings, c.Unchecked()}
}

func (d *doctor) listPods() string { return "`kubectl -n " + d.DriverNamespace + " get pods -o wide`" }

func (d *doctor) checkControllers() {
	forbidden := slices.ContainsFunc(d.Unread, func(u Unread) bool { return u.Part == Disks && u.Forbidden })
	if d.Storage == nil && !forbidden {
		d.find("NoController", "namespace/"+d.DriverNamespace, "no controller answers there, so no volume can be made, grown or deleted",
			"look at "+d.listPods()+"; install the driver, or set --driver-namespace if it is elsewhere")
	}
	for _, replica := range d.Replicas {
		if replica.Error != "" && d.Storage != nil {
			d.find("ControllerNotAnswering", "pod "+d.DriverNamespace+"/"+replica.Pod, replica.Error, "look at "+d.listPods())
		}
	}
}

const defaultClassAnnotation = "storageclass.kubernetes.io/is-default-class"

func (d *doctor) checkClasses() {
	var ours []string
	hasDefault := false
	for _, name := range sortedKeys(d.classes) {
		class := d.classes[name]
		hasDefault = hasDefault || class.Annotations[defaultClassAnnotation] == "true"
		if class.Provisioner != driver.Name {
			continue
		}
		ours = append(ours, name)
		if !AllowsExpansion(class) {
			d.find("ClassWithoutExpansion", "storageclass/"+name, "its claims cannot grow", ExpansionFix(class))
		}
		mayServe := func(node string) bool { return !d.Answers(node) || d.Pool(node, poolOfClass(class)).Name != "" }
		if len(d.Storage) > 0 && !slices.ContainsFunc(d.expectedNodes(), mayServe) {
			d.find("ClassWithoutPool", "storageclass/"+name, fmt.Sprintf("no node has its pool %q", poolOfClass(class)), "add the pool to the chart's values, or correct the class")
		}
	}
	if !hasDefault && len(ours) > 0 {
		waiting := slices.ContainsFunc(d.Claims, func(c core.PersistentVolumeClaim) bool {
			return c.Spec.StorageClassName == nil && c.Spec.VolumeName == "" && (d.namespace == "" || c.Namespace == d.namespace)
		})
		d.findings = append(d.findings, Finding{"NoDefaultClass", "cluster", "there is no default storage class, so a claim that names none stays Pending",
			"kubectl annotate storageclass " + ours[0] + " " + defaultClassAnnotation + "=true", !waiting})
	}
}

func (d *doctor) checkNodes() {
	for _, name := range d.expectedNodes() {
		switch {
		case d.Answers(name) || d.Doubt(name) != "":
		case d.connected(name):
			d.find("NodeNotConnected", "node/"+name, "it does not say what it holds: "+d.Storage[name].Error, "read the log of its pod in "+d.listPods())
		default:
			d.find("NodeNotConnected", "node/"+name, "it is not connected, so its volumes cannot be made, grown or deleted; "+d.absence(name),
				fmt.Sprintf("look at %s; if the node is gone for good, run `kubectl headroom retire %s`", d.listPods(), name))
		}
	}
}

func (d *doctor) checkPools() {
	for _, name := range sortedKeys(d.Storage) {
		for _, finding := range d.Storage[name].Findings {
			d.find(string(finding.Reason), "node/"+name, finding.Message, "")
		}
		for _, p := range d.Storage[name].Pools {
			object := fmt.Sprintf("pool %q on node/%s", p.Name, name)
			if trouble := cmp.Or(p.Error, p.Danger, p.Closed); trouble != "" {
				d.find("PoolInTrouble", object, trouble, "")
			} else if p.FreeForNew < 16*size.MiB {
				d.find("PoolFull", object, fmt.Sprintf("it has no room for a new volume, and %s for growth", Rough(p.Free)),
					"add space to it, or delete claims; `kubectl headroom orphans` lists volumes and snapshots that nothing uses")
			}
		}
	}
}
